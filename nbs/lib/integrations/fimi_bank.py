"""The module by whose name verifiers finds our tasks: `vf-eval fimi-bank`."""

from fimi_banking.integrations.verifiers_env import verifiers_classes

BankTaskset, BankHarness, LocalEnv = verifiers_classes()
__all__ = ["BankHarness", "BankTaskset", "LocalEnv"]
