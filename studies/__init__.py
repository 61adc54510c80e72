"""Sweeps and outlier exposure studies: grids of training runs, and their aggregated results.

`__init__.pyi` lists the public names, each of which is imported on first use.
"""

from openset_oracle.common.lazy_exports import export_lazily

__getattr__, __dir__, __all__ = export_lazily(__name__)
