-- The id of the option that a person or another system picked for the case, if one did.
ALTER TABLE interactions ADD COLUMN suggestion TEXT;
ALTER TABLE gold ADD COLUMN suggestion TEXT;

-- A link's hash covers this column only where it isn't NULL, so earlier links keep their hashes.
ALTER TABLE audit ADD COLUMN suggestion TEXT;
