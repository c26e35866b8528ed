"""The config language of mixtures: from a file, in any known form, to checked keys."""
