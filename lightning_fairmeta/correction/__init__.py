"""From scores and groups to a fair rule for each task, without Lightning.

Begin with `rule.apply_rule`, which is the rule, and `prior.Correction`, which learns it.
"""
