"""What runs inside the trainer."""

from nemo_overlap.versions import require_supported

require_supported()
