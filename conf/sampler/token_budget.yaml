_target_: fastexp.samplers.TokenBudgetSampler
impl: ${impl}
max_tokens: 1000
max_sentences: null
multiple: 8
