"""Stand-ins for the datasets of well-known trainers, on data in any format.

Each module is named after its trainer, and imports that trainer only when it is used.
"""
