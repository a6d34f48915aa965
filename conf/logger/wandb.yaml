_target_: fastexp.loggers.WandbLogger
project: fastexp
entity: null
mode: offline
