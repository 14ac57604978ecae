//! Images: reading them from their sources, and packing and unpacking their layers. Private to the project.
