# What config.yaml and every saved run.yaml start from. The keys and their defaults are in fastexp/config/schema.py.
defaults:
  - schema
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null  # run.yaml takes the place of .hydra/
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S-%f}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: fastexp.jobs.command_line.SweepCallback
  help:
    app_name: fastexp
    template: |
      Train, and compare implementations. Any key below can be set as key=value.

        fastexp train dataset.path=FOLDER          one run
        fastexp train -m impl=reference,optimized  a sweep, which ends with a verdict
        fastexp train impl=checked                 compare both sides at every step
        fastexp train resume=RUN                   go on from a run's last checkpoint
        fastexp ablate                             flip each pair alone
        fastexp prepare dataset.path=FOLDER        only build the store

      == Groups (group=option) ==

      ${fastexp.groups:}

      == Keys ==

      $CONFIG
      --hydra-help lists Hydra's own flags.
