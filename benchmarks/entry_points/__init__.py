"""Every public entry point that has no benchmark of its own, beside its nearest peer."""
