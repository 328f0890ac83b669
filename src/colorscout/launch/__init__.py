"""Running scouts: local workers, Modal, the LR finder and estimates."""
