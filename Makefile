# Each target installs what it needs into .venv, made with python3.
# PYTHON=/path/to/python makes .venv from that Python instead, and reuses its packages.

BASE := $(or $(PYTHON),python3)
RUN := .venv/bin/python

.PHONY: demo test test-slow lint

demo: .venv/installed
	rm -rf runs/demo
	$(RUN) diagnose.py --out runs/demo/diagnosis
	$(RUN) inbiased.py --method plain --shuffle-channels --out runs/demo/plain
	$(RUN) inbiased.py --method inbiased --shuffle-channels --out runs/demo/inbiased
	$(RUN) entropic_aug.py --epochs 4 --out runs/demo/entropic
	$(RUN) evaluate.py runs/demo/plain runs/demo/inbiased runs/demo/entropic \
		--sample 200 --out runs/demo/evaluation
	@echo
	@echo "Now open runs/demo/evaluation/report.html in a browser."

test: .venv/installed-test
	$(RUN) -m pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: .venv/installed-test
	$(RUN) -m pytest --numprocesses 2 --dist worksteal -m slow

lint: .venv/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy *.py toolkit benchmarks examples

# torchattacks pins an old `requests`, which it does not need for PGD.
.venv/installed-%: .venv/installed
	$(RUN) -m pip install --quiet --editable '.[$*]'
	test $* != test || $(RUN) -m pip install --quiet --no-deps torchattacks
	touch $@

# A .pth file lends PYTHON's packages even when it is itself in a virtual environment,
# which --system-site-packages would not.
.venv/installed: pyproject.toml
	@$(BASE) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=/path/to/python")'
	test -x .venv/bin/pip || $(BASE) -m venv .venv
ifdef PYTHON
	$(PYTHON) -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
		> "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
endif
	$(RUN) -m pip install --editable .
	touch $@
