"""The commands of ``python -m mxnet_dropblock``."""
