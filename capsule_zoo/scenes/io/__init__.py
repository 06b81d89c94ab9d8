"""From files to cubes, for any format. Each format has a reader in ``capsule_zoo_datasets``."""
