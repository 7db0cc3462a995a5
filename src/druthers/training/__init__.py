"""LoRA DPO on groups of responses."""
