"""Cell types from principal components, and labels for a second batch without a refit."""

import matplotlib.pyplot as plt
from sklearn.metrics import adjusted_rand_score

import spectral_gpu as sg

components, types = sg.datasets.cells(12_000, n_types=10)
first = slice(10_000)
second = slice(10_000, None)

model = sg.SpectralClustering(10).fit(components[first])
print(model.diagnostics_)

agreement = adjusted_rand_score(types[first], model.labels_)
held_out = adjusted_rand_score(types[second], model.predict(components[second]))
print(f"ARI {agreement:.3f} on the fitted cells, {held_out:.3f} on the second batch")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
sg.pl.embedding(model, ax=axes[0]).set_title(f"10,000 cells, ARI {agreement:.2f}")
sg.pl.spectrum(model, ax=axes[1])
sg.pl.sizes(model, ax=axes[2]).set_title("Cluster sizes")
figure.savefig("single_cells.png", dpi=90)
