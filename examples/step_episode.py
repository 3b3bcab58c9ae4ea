"""Step through one episode, as a trainer would."""

import fimi_banking as fimi

env = fimi.BankEnv(fimi.load_split("heldout", limit=1)[0])
messages, info = env.reset(seed=0)  # Give your policy `messages` and `info["tools"]`.
terminated = truncated = False
while not (terminated or truncated):
    message = {"role": "assistant", "content": "Could you tell me more?"}
    messages, reward, terminated, truncated, info = env.step(message)
print(env.trajectory, env.score, f"reward: {reward}", sep="\n")
