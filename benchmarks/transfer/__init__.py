"""Starting from a pretrained model, beside a linear probe, fine-tuning and LoRA."""
