"""Pictures. All but the plots are plain HTML, which draws wherever widgets do."""
