"""Readers that turn a user's images and tables into training, validation and test splits.

Import the module that you need (`images`, `tables` or `output`): each loads only its own dependencies.
"""
