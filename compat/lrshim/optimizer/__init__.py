"""An optimizer's state by parameter, whichever framework saved it, and the map that moves it to another model."""
