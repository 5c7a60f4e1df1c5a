"""The public classes and functions that hand datasets to users. They wrap the layers below and hold no mechanism."""
