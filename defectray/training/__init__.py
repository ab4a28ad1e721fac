"""Trainer, samplers, losses and training methods. Independent of Ray."""
