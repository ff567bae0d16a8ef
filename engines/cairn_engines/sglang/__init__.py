"""SGLang, as single servers or as prefill/decode pairs."""
