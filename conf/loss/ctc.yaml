_target_: fastexp.losses.CTCLoss
impl: ${impl}
backend: auto
fused: auto
label_smoothing: 0.0
skip_unalignable: true  # Skip sentence pairs with too few output positions. The run reports how many.
validate: true
