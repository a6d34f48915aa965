_target_: fastexp.loggers.MLflowLogger
experiment: fastexp
tracking_uri: null
