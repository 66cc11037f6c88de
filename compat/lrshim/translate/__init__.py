"""From what a source shows to a State, and from a State to a target. No framework is named here."""
