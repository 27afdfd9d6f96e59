"""π0.5: pictures, a task and the state go through PaliGemma, and an expert turns noise into actions."""
