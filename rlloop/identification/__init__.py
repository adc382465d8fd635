"""System identification: fitting a plant's nominal model, and judging its log."""
