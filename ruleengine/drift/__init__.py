"""Reference distributions, and the detection of drift from them."""
