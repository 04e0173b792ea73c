from featkit._frontend.steps.base import apply_step as apply_step  # MOVED
from featkit._frontend.steps.base import apply_steps as apply_steps  # MOVED
