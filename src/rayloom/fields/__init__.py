"""Trainable fields that several methods share."""
