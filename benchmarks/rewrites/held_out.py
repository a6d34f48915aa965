"""The rewrites that were written after the rule's constants were frozen."""
