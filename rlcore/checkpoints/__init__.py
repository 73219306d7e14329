"""What a checkpoint holds, how it is committed, and what a resume may change."""
