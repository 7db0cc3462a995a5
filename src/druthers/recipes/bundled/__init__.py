"""What comes with the package: the demo's task, and general prompts for the forgetting check."""
