"""What a path and a run hold: threads, barriers, who knows of which access, and the inputs."""
