"""The kernels in SGLang: its plug-in, and a command that does not serve without them."""
