"""Compiled kernels of the Hamming model.

A code has one bit for each predicate, packed into word_count 64-bit words. A key has
2 * word_count words: the code, then a mask of its missing bits. A code with no missing bit is
complete, and any other is partial. A record is a stored key with a count for each class.
"""
