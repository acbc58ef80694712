name: demo
script: train.py
grace: 5s
