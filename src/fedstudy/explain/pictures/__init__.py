"""Pictures of images and of what a model saw in them. They are written where the images are, and never sent."""
