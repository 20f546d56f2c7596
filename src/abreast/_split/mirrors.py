from abreast._split.memory import Mirror as Mirror
from abreast._split.memory import moved as moved
