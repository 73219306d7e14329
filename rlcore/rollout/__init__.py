"""From prompts to scored groups: the orchestrator, and the engine replicas as the controller sees them."""
