"""All that Cairn knows about inference engines, one folder for each.

To add an engine, give it a folder whose engine.py defines an `Engine` (see interface.py), list that in registry.py,
and add its name to `spec.engine.type` in cairn_crds.engine. The flags that its `args` may not have go in
cairn_crds.flags, because the API server checks them.
"""
