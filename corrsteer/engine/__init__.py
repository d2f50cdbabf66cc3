"""Batched inference that shares one prefill between arms. Needs only torch and transformers."""
