# yaml-language-server: $schema=../../docs/job.schema.json
name: zero2
script: train.py
args: [--steps, 60, --save-every, 10]
grace: 30s
# To carry on from the last checkpoint after a failure, with the last host of the hostfile as a spare:
# restart: {max: 3, spares: 1}
