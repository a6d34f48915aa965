"""Preparation in compiled code on all cores, in memory that grows with the vocabulary alone.

1. `spool`: each text is read and parsed once, into a binary file that is kept in the cache.
2. `vocabulary`: each thread counts one column at a time, so that only a few hash tables exist at once.
3. `encoder`: blocks of rows are encoded, perhaps pass through `shuffle`, and go to the store.

The arrays equal the reference's exactly, with any number of threads.
"""
