_target_: fastexp.losses.CTCLoss
impl: ${impl}
backend: auto
fused: auto
label_smoothing: 0.0
skip_unalignable: true  # The run counts and reports them.
validate: true
