"""From scores and groups to a fair rule for each task, without Lightning. Begin with `prior.Correction`."""
