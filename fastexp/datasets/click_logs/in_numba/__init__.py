"""Optimized preparation: compiled, multi-threaded, and with memory that grows only with the vocabulary.

1. `spool`: each file is parsed once, into a binary file (a spool) that is kept in the cache. The ids of
   other tables become 32-bit codes on the way, and their spools last only until the store is built.
2. `pipeline`: each thread counts the ids of one column at a time, so that only a few hash tables exist at once.
3. `encoder`: blocks of rows are encoded, optionally pass through `shuffle`, and are written to the store.

The arrays equal the reference's exactly, with any number of threads.
"""
