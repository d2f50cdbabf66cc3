"""The fitting methods. `load_methods` imports every module here and reads its `METHODS` list.

Settings validation needs the registry, so these modules import torch only inside functions.
"""
