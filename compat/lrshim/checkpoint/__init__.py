"""What a checkpoint format implements, a reader and a writer, and the parts that most formats share."""
