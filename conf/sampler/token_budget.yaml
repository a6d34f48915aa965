_target_: fastexp.samplers.TokenBudgetSampler
impl: ${impl}
max_tokens: 1000  # per batch, including padding
max_sentences: null
multiple: 8  # Batch sizes are rounded down to a multiple of this.
