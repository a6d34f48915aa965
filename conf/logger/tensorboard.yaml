_target_: fastexp.loggers.TensorBoardLogger
