"""One module for each command, holding a function of the same name. Nothing else needs to know of a new one.

The function's docstring is its help. A parameter of type `DatasetArgument` brings the keywords of `open` as flags.
`--help` imports every module here, so each imports its tool, NumPy and Rich inside the function.
"""
