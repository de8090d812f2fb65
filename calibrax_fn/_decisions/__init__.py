"""From embeddings to answers: which known class is this, or is it none of them?"""
